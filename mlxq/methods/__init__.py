"""The ways to choose codes. `protocol.Method` says what one must do, and `recipe.METHODS` lists them."""
