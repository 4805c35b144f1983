"""What a rank and the sidecar agree on: messages, records and the ring's layout. No sockets."""
