//! The OpenAI and admin APIs of the Warmlane router.
