"""What MLflow holds, read with its own client."""

from mlflow import MlflowClient

from fedtrain.checkpoint.reading import load_checkpoint


class Experiment:
    def __init__(self, store, name):
        self.client, self.name = MlflowClient(store), name

    def runs(self):
        found = self.client.get_experiment_by_name(self.name)
        oldest_first = ["start_time ASC"]
        return self.client.search_runs(found.experiment_id, order_by=oldest_first) if found else []

    def only_run(self):
        (run,) = self.runs()
        return run

    def outcome(self):
        run = self.only_run()
        return run.info.status, run.data.tags.get("fedtrain.outcome")

    def points(self, key, run=None):
        history = self.client.get_metric_history((run or self.only_run()).info.run_id, key)
        return sorted((point.step, point.value) for point in history)

    def has_reached(self, round_num):
        return bool(self.runs()) and round_num in dict(self.points("train/loss"))

    def assert_matches(self, folder, run=None):
        """One point for each cell of the results. A replayed round's clocks are its first try's."""
        run, rows = run or self.only_run(), list(load_checkpoint(folder).history)
        columns = {name for row in rows for name in row} - {"round"}
        assert set(run.data.metrics) == columns
        for name in columns:
            expected = [(row["round"], row[name]) for row in rows if name in row]
            found = self.points(name, run)
            assert [step for step, _ in found] == [step for step, _ in expected], name
            assert name.endswith("_secs") or found == expected, name
