"""The commands in tools/consumer, which use ampguard from outside the checkout as the manual says to."""
