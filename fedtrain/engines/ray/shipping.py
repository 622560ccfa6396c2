"""Carries the clients' setup, with the user's own code, to machines that do not have its files."""

import contextlib
import dataclasses
import os
import pickle
import sys
from pathlib import Path
from types import ModuleType

from ray import cloudpickle

from fedtrain.backends.trainer import ClientSetup
from fedtrain.core import user_code
from fedtrain.core.errors import UsageError
from fedtrain.models import catalog
from fedtrain.models.model_fn import ModelFn

_SAVED_MODEL = "model.keras"
_NEVER_SENT = {"fedtrain", "__main__", *sys.stdlib_module_names}  # `__main__` is pickled whole.


@dataclasses.dataclass(frozen=True)
class PackedSetup:
    """Ray's own `runtime_env` would upload whole folders, with the data and runs in them."""

    files: dict[str, bytes]  # By relative path.
    pickled_setup: bytes  # Unpickled only once the files are there to be imported.
    working_folder: str = dataclasses.field(default_factory=os.getcwd)

    @classmethod
    def pack(cls, setup: ClientSetup) -> "PackedSetup":
        """Call it after building the model, which imports all the code that it needs."""
        files = {}
        builder: object = setup.model_fn
        if isinstance(model_fn := setup.model_fn, ModelFn):
            builder = model_fn.model
            if isinstance(builder, str) and builder.endswith(".keras"):
                files[_SAVED_MODEL] = Path(builder).expanduser().read_bytes()
            elif isinstance(builder, str) and builder not in catalog.BUILT_IN:
                builder = user_code.load(builder, "--model")
                setup = _with_model(setup, builder)
        files |= _own_modules(sys.modules.get(getattr(builder, "__module__", "")))
        try:
            return cls(files, cloudpickle.dumps(setup))
        except (pickle.PicklingError, TypeError) as error:
            raise UsageError(
                f"The model function cannot be sent to Ray's workers: {error}. "
                "Define it at the top level of a file, and let it build all that it uses."
            ) from error

    def unpack(self, folder: Path) -> ClientSetup:
        with contextlib.suppress(OSError):  # Relative paths work on nodes that have the folder.
            os.chdir(self.working_folder)
        for name, content in self.files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)
        sys.path.insert(0, str(folder))  # Ahead of any older copy on this machine.
        with user_code.blaming("Importing the model's code"):
            setup = pickle.loads(self.pickled_setup)
        if _SAVED_MODEL in self.files:
            return _with_model(setup, str(folder / _SAVED_MODEL))
        return setup


def _with_model(setup: ClientSetup, model: object) -> ClientSetup:
    model_fn = dataclasses.replace(setup.model_fn, model=model)  # type: ignore[type-var]
    return dataclasses.replace(setup, model_fn=model_fn)


def _own_modules(model_module: ModuleType | None) -> dict[str, bytes]:
    """Returns the source of what was imported from the user's folders, by import path.

    Those are the working folder, the script's, the model's, and that of each `file.py:name`.
    """
    places = {module: place for module in [*sys.modules.values()] if (place := _place_of(module))}
    own_folders = {Path.cwd(), Path(sys.path[0]).resolve()} | {
        folder
        for module, (folder, _) in places.items()
        if module is model_module or module.__spec__ is None  # None if it was loaded by its path.
    }
    return {
        path: Path(vars(module)["__file__"]).read_bytes()
        for module, (folder, path) in places.items()
        if folder in own_folders
    }


def _place_of(module: object) -> tuple[Path, str] | None:
    """Returns the folder that a user's module was imported from, and the path to import it by."""
    # Asking a lazy module for an attribute would load it.
    attributes = vars(module) if type(module) is ModuleType else {}
    file, names = attributes.get("__file__") or "", attributes.get("__name__", "").split(".")
    is_installed = "site-packages" in file or "dist-packages" in file
    if is_installed or names[0] in _NEVER_SENT or not file.endswith(".py"):
        return None
    if os.path.basename(file) == "__init__.py":
        names.append("__init__")
    folders = Path(file).absolute().parents
    if len(folders) < len(names) or not os.path.isfile(file):
        return None
    depth = 0 if attributes.get("__spec__") is None else len(names) - 1
    return folders[depth].resolve(), "/".join(names) + ".py"
