//! Turns an OpenAI request into the token ids that the engine will see.
