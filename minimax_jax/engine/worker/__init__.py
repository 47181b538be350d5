"""What runs on the devices, and the code that feeds it."""
