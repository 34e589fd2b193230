"""From a request's body to the tokens that the engine will see."""
