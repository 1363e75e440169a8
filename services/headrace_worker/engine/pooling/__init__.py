"""The engine that embeds and reranks: a network gives each token's state, and a head makes one vector of them."""
