"""The servers and sockets that start-up and the launcher share."""
