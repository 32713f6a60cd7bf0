"""What a run would cost: the real scheduling and scaling code, over modelled rollouts, hosts and time."""
