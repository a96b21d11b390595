"""The skills that nbkit ships."""
