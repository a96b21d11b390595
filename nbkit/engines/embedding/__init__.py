"""What an engine implements in order to embed, and the parts that engines share for it."""
