"""A hook that adds the device's peak memory to results.csv. Any hook slows rounds down."""


def probe(server_state: object, train_metrics: object, round_num: int) -> dict[str, float]:
    import jax  # Only now, so that the backend is the first to set it up.

    statistics = jax.local_devices()[0].memory_stats()  # None on a CPU.
    return {"probe/peak_device_mib": statistics["peak_bytes_in_use"] / 2**20 if statistics else 0.0}
