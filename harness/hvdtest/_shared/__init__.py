"""What the controller, the workers and their supervisors all use to find and talk to each other."""
