import pytest

from evoke_dist.config import load_settings
from evoke_dist.errors import InputError
from evoke_dist.files import read_text

TEXT = "The café\u2019s bill was 12 €.\n\nNaïve, but paid.\n"


def test_arguments_come_before_variables_and_variables_before_the_file(tmp_path, monkeypatch):
    (tmp_path / "config.toml").write_text('budget = 1\npolicy = "a"\nwarm_bytes = "8 GB"\ncold_bytes = "1.5GiB"')
    monkeypatch.setenv("EVOKE_CONFIG", str(tmp_path / "config.toml"))
    monkeypatch.setenv("EVOKE_BUDGET", "2")
    monkeypatch.setenv("EVOKE_POLICY", "b")
    settings = load_settings(budget=3, policy=None)
    assert (settings.budget, settings.policy, settings.warm_bytes, settings.cold_bytes) == (3, "b", 8e9, 3 << 29)


@pytest.mark.parametrize(
    ("given", "message"),
    [({"buget": 1}, "nearest is 'budget'"), ({"hot_bytes": "lots"}, "such as 8GiB"), ({"budget": 0}, "0 for budget")],
)
def test_a_bad_setting_is_named(given, message):
    with pytest.raises(InputError, match=message):
        load_settings(**given)


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
def test_files_read_the_same_however_they_were_saved(tmp_path, encoding, line_end):
    (tmp_path / "file").write_bytes(TEXT.replace("\n", line_end).encode(encoding))
    assert read_text(tmp_path / "file") == TEXT


@pytest.mark.parametrize(
    ("content", "message"),
    [(b" \n", "is empty"), (b"%PDF-1.7", "is a PDF"), (bytes(range(256)) * 4, "not a text file")],
)
def test_what_is_not_text_is_refused_by_name(tmp_path, content, message):
    (tmp_path / "file").write_bytes(content)
    with pytest.raises(InputError, match=f"file .*{message}"):
        read_text(tmp_path / "file")
