from tests.memory.conftest import HANDBOOK
from tests.support.fleet import Fleet
from tests.support.manual import examples


def test_the_examples_in_the_manual_run_without_embeddings(tmp_path, monkeypatch, capsys):
    with Fleet(
        tmp_path, {"agents.yaml": examples("how-to/memory.md", "yaml")[0]}, {"REACH_EMBEDDINGS": "off"}
    ) as fleet:
        fleet.write(HANDBOOK, "handbook")
        shown = [
            fleet.run(*line.split()[1:], check=True).stdout
            for line in examples("how-to/memory.md", "sh")[0].splitlines()
        ]
        assert "2 documents as 3 passages" in shown[0] and "gate 4" in shown[1]
        fleet.worker()
        monkeypatch.chdir(tmp_path)
        exec(examples("how-to/memory.md", "python")[0], {})
        assert capsys.readouterr().out == "handbook/returns.md\n"
