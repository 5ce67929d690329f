"""One spec for each kind of model tells the trainer and the commands how to build, feed and score it."""
