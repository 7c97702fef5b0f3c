"""The code behind the commands in tools/."""
