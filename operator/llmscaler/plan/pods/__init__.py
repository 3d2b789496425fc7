"""Takes each pod to the state that is wanted for it."""
