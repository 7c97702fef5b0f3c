import json

from . import backend_summary


def event(log):
    return json.dumps({"testResult": {"testActionOutput": [{"name": "test.log", "uri": log.as_uri()}]}}) + "\n"


def test_counts_each_log_once_and_says_why_a_back_end_did_not_run(tmp_path, capsys):
    first, second = tmp_path / "a 100% log", tmp_path / "other"
    first.write_bytes(b"noise \xff\ntally\tcuda\tnot run\tno GPU\ntally\tcpu\tpassed\n")
    second.write_text("tally\tcpu\tpassed\ntally\tcpu\tfailed\n")
    (tmp_path / "events").write_text(event(first) + "{}\n" + event(first) + event(second) + '{"cut": ')
    backend_summary.main([str(tmp_path / "events")])
    assert capsys.readouterr().out == "cpu       2 passed, 1 FAILED\ncuda      1 NOT RUN: no GPU\n"


def test_says_nothing_if_no_test_ran(tmp_path, capsys):
    (tmp_path / "events").touch()
    backend_summary.main([str(tmp_path / "events")])
    assert capsys.readouterr().out == ""
