"""The trusted rules: experiment, write boundary, gates, trial, ledger, git, lock and handshake."""
