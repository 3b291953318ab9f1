"""An agent's scratch copy of a program, and the tools that read, edit and run it. It requires no judge."""
