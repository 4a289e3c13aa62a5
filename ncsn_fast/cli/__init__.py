"""The `ncsn-fast` command. Each command imports torch only once it runs."""
