"""What the default registration runs. Read `config`, `result`, `pipeline` and `api` for the method."""
