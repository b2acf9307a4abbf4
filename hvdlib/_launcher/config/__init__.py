"""From flags, the YAML file and host lists to a plan of what to run where."""
