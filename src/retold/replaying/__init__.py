"""Running a recording again, with either the program or the model live."""
