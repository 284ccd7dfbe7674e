"""Secrets are redacted, and ordinary settings are not."""

import pytest

from genexp.core import secrets
from tests.support.jobs import TINY_JOB, run

RANDOM = "sk-0123456789abcdefABCDEF"


@pytest.mark.parametrize("variable", ["SORT_KEY", "DB_PASSWORD", "EOS_TOKEN"])
def test_a_variable_that_holds_an_ordinary_word_corrupts_no_config(monkeypatch, variable):
    monkeypatch.setenv(variable, "question")
    values = {"data": {"prompt": "Q: {{question}}", "rows": [{"token": "a column", "password": "another"}]}}
    assert secrets.redact(values) == values
    assert secrets.redact_override("data.prompt=question") == "data.prompt=question"


def test_such_a_run_resumes(tmp_path, monkeypatch):
    monkeypatch.setenv("SORT_KEY", "question")
    data = {"rows": [{"question": "a", "answer": "b"}], "prompt": "question", "target": "answer"}
    done = run(tmp_path, {"trainer": {"save_steps": 4}}, base=TINY_JOB | {"data": data})
    assert run(tmp_path, {"resume": "auto", "trainer": {"max_steps": 5}}, base=done.config()).results()["step"] == 5


def test_real_secrets_are_still_redacted(monkeypatch):
    monkeypatch.setattr(secrets, "known", set())
    monkeypatch.setenv("VENDOR_KEY", RANDOM)
    monkeypatch.setenv("DB_PASSWORD", "correct horse")
    assert secrets.redact({"note": f"use {RANDOM}"}) == {"note": "use <redacted>"}
    assert secrets.scrub("login with correct horse") == "login with <redacted>"
    secrets.remember_variables("{'tags': ['${oc.env:DB_PASSWORD}']}")
    assert secrets.redact({"tags": ["correct horse"]}) == {"tags": ["<redacted>"]}
