"""One module for each subcommand of `plmx`."""
