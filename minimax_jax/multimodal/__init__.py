"""Images and video: from what a request gives to the patches that the tower takes, and their places in a prompt."""
