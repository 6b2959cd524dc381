"""What the object store holds: the owner's record, logs in segments, and blocks in packs. See docs/formats.md."""
