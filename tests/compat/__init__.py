"""What released versions offer and have stored, and the tests that hold this one to it."""
