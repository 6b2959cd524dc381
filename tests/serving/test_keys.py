"""Keys that change while a service runs."""

import pytest

from evoke_client.errors import AccessError
from evoke_dist.config import Settings
from evoke_dist.serving.access import Caller, KeysFile, load_access

OLD, NEW = "the-old-key-of-acme", "the-new-key-of-acme"


def test_the_keys_follow_their_file_and_no_edit_admits_everyone(tmp_path):
    def edit(text):
        path.write_text(text)
        keys.reload()

    def admitted():
        found = {}
        for key in (OLD, NEW, ""):
            try:
                found[key] = access.caller(f"Bearer {key}")
            except AccessError:
                continue
        return found

    path = tmp_path / "keys.toml"
    path.write_text(f'[tenants.acme]\nkeys = ["{OLD}"]')
    access = load_access(Settings(keys_file=path))
    keys = KeysFile(access, path)
    edit(f'[tenants.acme]\nkeys = ["{NEW}"]')
    assert admitted() == {NEW: Caller("acme")} and keys.error is None
    for unusable in ("", "[tenants", 'admin_keys = ["short"]'):
        edit(unusable)
        assert admitted() == {NEW: Caller("acme")} and "unchanged" in keys.error
    path.unlink()
    keys.reload()
    assert admitted() == {NEW: Caller("acme")}
    edit(f'[tenants.other]\nkeys = ["{NEW}"]')
    assert admitted() == {} and "need a restart" in keys.error
    with pytest.raises(AccessError):
        access.caller("")
