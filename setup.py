import runpy
from pathlib import Path

from setuptools import find_packages, setup

ROOT = Path(__file__).parent
JAX_VERSIONS = ">=0.10,<0.12"
EXTRAS = {
    "jax": [f"jax{JAX_VERSIONS}"],
    "excel": ["python-calamine>=0.3", "pandas>=2.2"],
    "ray": ["ray>=2.55"],
    "s3": ["s3fs>=2025.1"],
    "gcs": ["gcsfs>=2025.1"],
    # MLflow's client and what its SQL stores need. The whole package would hold pyarrow back.
    "mlflow": ["mlflow-skinny>=3.18", "sqlalchemy>=2", "alembic>=1.11"],
    "wandb": ["wandb>=0.32"],
}

setup(
    name="fedtrain",
    version=runpy.run_path(str(ROOT / "fedtrain" / "__init__.py"))["__version__"],
    description="Federated learning experiments that resume, bit for bit, after preemption",
    long_description=(ROOT / "README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    python_requires=">=3.11",
    packages=find_packages(include=["fedtrain", "fedtrain.*"]),
    package_data={"": ["py.typed", "*.html"], "fedtrain.data": ["digits/*"]},
    # requirements/jax.txt repeats these, with JAX in TensorFlow's place. Keras and TensorFlow have
    # ceilings because we use private names of theirs: see the two files named internals.
    install_requires=[
        "absl-py>=1.4",
        "chardet>=7.7",
        "dp-accounting>=0.4.3",
        "filelock>=3.12",
        "fsspec>=2025.1",
        "h5py>=3.10",
        "jinja2>=3.1",
        "joblib>=1.3",
        "keras>=3.16,<3.17",
        "matplotlib>=3.8",
        "ml-dtypes>=0.2",
        "numpy>=1.25",
        "pandas>=2",
        "pillow>=10",
        "protobuf>=4.25",
        "pyarrow>=14",
        "scipy>=1.9",
        "tensorboardX>=2.6",
        "tensorflow>=2.22,<2.23",
        "tqdm>=4.66",
        "xxhash>=3.4",
    ],
    extras_require={
        **EXTRAS,
        "all": [name for extra in EXTRAS.values() for name in extra],
        "jax-cuda": [f"jax[cuda13]{JAX_VERSIONS}"],
    },
    # Where file names ignore case, the usual folder `build` would clash with BUILD.
    options={"build": {"build_base": ".build"}},
    entry_points={"console_scripts": ["fedtrain = fedtrain.cli.main:main"]},
)
