"""Planning the measurements, starting ranks and collecting their samples."""
