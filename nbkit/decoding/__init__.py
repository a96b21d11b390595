"""The one decode loop, which every in-process engine runs under."""
