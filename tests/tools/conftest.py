import signal

import pytest

from tritonbatch._cli.main import main


@pytest.fixture
def command(capsys, tmp_path, monkeypatch):
    """Runs `tritonbatch` in this process, in an empty folder. Returns its status and output."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(signal, "signal", lambda *_: None)

    def run(*words):
        try:
            status = main([str(word) for word in words])
        except SystemExit as stop:
            status = stop.code
        text = "".join(capsys.readouterr())
        assert "Traceback" not in text
        return status, text

    return run
