import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from evoke_client.api import limits
from evoke_client.errors import InputError, TooLargeError
from evoke_client.files.reading import read_text
from evoke_dist.config import load_settings
from evoke_dist.serving.access import Caller, load_access


def test_arguments_come_before_variables_and_variables_before_the_file(tmp_path, monkeypatch):
    (tmp_path / "config.toml").write_text('budget = 1\npolicy = "a"\nwarm_bytes = "8 GB"\ncold_bytes = "1.5GiB"')
    monkeypatch.setenv("EVOKE_CONFIG", str(tmp_path / "config.toml"))
    monkeypatch.setenv("EVOKE_BUDGET", "2")
    monkeypatch.setenv("EVOKE_POLICY", "b")
    settings = load_settings(budget=3, policy=None)
    assert (settings.budget, settings.policy, settings.warm_bytes, settings.cold_bytes) == (3, "b", 8e9, 3 << 29)


@pytest.mark.parametrize(
    ("wrong", "message"),
    [({"buget": 1}, "nearest is 'budget'"), ({"hot_bytes": "lots"}, "such as 8GiB"), ({"budget": 0}, "0 for budget")],
)
def test_a_bad_setting_is_named(wrong, message):
    with pytest.raises(InputError, match=message):
        load_settings(**wrong)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_config_and_keys_files_read_the_same_however_they_were_saved(tmp_path, monkeypatch, encoding):
    (tmp_path / "keys").write_bytes(
        '\r\n[tenants.a] # caf\u00e9\r\nkeys = "0123456789abcdef"\r\nquota = "8 GB"'.encode(encoding)
    )
    (tmp_path / "config").write_bytes(f"model = 'caf\u00e9'\r\n\r\nkeys_file = '{tmp_path}/keys'".encode(encoding))
    monkeypatch.setenv("EVOKE_CONFIG", str(tmp_path / "config"))
    access = load_access(settings := load_settings())
    assert (settings.model, access.quotas_bytes) == ("caf\u00e9", {"a": 8e9})
    assert access.caller("bearer 0123456789abcdef") == Caller("a", admin=False)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "has no keys"),
        ('admin_key = ["0123456789abcdef"]', "nearest is 'admin_keys'"),
        ('admin_keys = ["short"]', "at least 16"),
        ('admin_keys = ["0123456789abcdef"]\n[tenants.a]\nkeys = ["0123456789abcdef"]', "also given to another tenant"),
        ('[tenants."a/jobs"]', "a tenant's name"),
        ('[tenants.a]\nquota = "lots"', "such as 8GiB"),
    ],
)
def test_a_bad_keys_file_is_named_without_its_keys(tmp_path, content, message):
    (tmp_path / "keys").write_text(content)
    with pytest.raises(InputError, match=message) as refusal:
        load_access(load_settings(keys_file=tmp_path / "keys"))
    assert "0123456789" not in str(refusal.value)


def test_a_misspelt_variable_is_named_and_a_strangers_is_left_alone(monkeypatch):
    monkeypatch.setenv("EVOKE_SERVICE_PORT", "8000")
    load_settings()
    monkeypatch.setenv("EVOKE_WARM_BYTE", "8GiB")
    with pytest.raises(InputError, match="nearest is 'EVOKE_WARM_BYTES'"):
        load_settings()


def test_a_file_past_the_limit_is_refused_and_never_cut_short(tmp_path):
    (tmp_path / "long").write_bytes(b"x" * (limits.TEXT_BYTES + 1))
    for path in (tmp_path / "long", Path("/dev/zero")):
        with pytest.raises(TooLargeError, match="larger than the limit of 16 MiB"):
            read_text(path)


@given(st.recursive(st.text('[]{},"\\x'), lambda inner: st.lists(inner) | st.dictionaries(st.text('["\\'), inner)))
def test_brackets_in_strings_do_not_count_as_nesting(value):
    def depth(it):
        return 0 if isinstance(it, str) else 1 + max(map(depth, it.values() if isinstance(it, dict) else it), default=0)

    room, text = limits.JSON_DEPTH - depth(value), json.dumps(value).encode()
    limits.check_json("it", b"[" * room + text + b"]" * room)
    with pytest.raises(TooLargeError, match="nested"):
        limits.check_json("it", b"[" * (room + 1) + text + b"]" * (room + 1))
