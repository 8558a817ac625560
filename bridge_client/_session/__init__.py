"""The one flow under every framework: begin, resume, save, stop, finish and verify."""
