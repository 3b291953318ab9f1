"""The host program: controller, models, search, workflow, command line and reports."""
