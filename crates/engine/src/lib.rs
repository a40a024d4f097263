//! Loads a plan and runs steps, speaking only in messages.
