"""The KV cache: pages, snapshots of sequences, and the prefix store in memory and on disk."""
