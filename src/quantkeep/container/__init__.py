"""Bytes on disk: headers, the manifest, shards, checksums and the commit. Imports no torch."""
