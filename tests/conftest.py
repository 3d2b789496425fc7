from hypothesis import settings

# On any machine: the same examples each time, and no deadline or check of speed to miss.
settings.load_profile("ci")
