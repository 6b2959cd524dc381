"""The LMDB files of a store: how they are opened, checked and rebuilt."""
