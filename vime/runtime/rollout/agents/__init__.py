"""Episodes that are conversations: an agent behind an OpenAI-compatible endpoint, or vime's own loop over tools.

    agent --HTTP--> endpoint --+
                               +--> Conversation --> Session --> engines
                   tool loop --+

A Conversation turns chat requests into tokens, and gives the trainer the very tokens that were sampled.
"""
