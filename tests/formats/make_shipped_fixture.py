"""Ships and backs up the data folder of format 2's fixture: `python -m tests.formats.make_shipped_fixture N`.

Run it once for each new format of the object store or of backups, and never for an old one.
"""

import shutil
import sys
import tarfile
import tempfile
from pathlib import Path
from types import SimpleNamespace

from evoke_dist.serving.inspection import backup
from tests.store.shipping.site import Site

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        with tarfile.open(Path(__file__).with_name("format-2.tar.xz")) as file:
            file.extractall(folder, filter="data")
        Path(folder, "data/store-0/membership.json").unlink()
        site = Site(Path(folder, "data"), f"file://{folder}/shipped/object-store").open()
        cluster = SimpleNamespace(pool=lambda: site.client, require_recovered=lambda _: None)
        Path(folder, "shipped/all.evoke").write_bytes(b"".join(backup.write(cluster, lambda _: True)))
        site.stop()
        shutil.make_archive(str(Path(__file__).with_name(f"object-store-{sys.argv[1]}")), "xztar", f"{folder}/shipped")
