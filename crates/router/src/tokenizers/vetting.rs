//! Checks the router's tokenizer against one worker's own.

use std::sync::{Arc, Weak};

use serde_json::json;
use warmlane_engines::Endpoint;
use warmlane_fleet::{Code, Problem, Rank, Worker};
use warmlane_prompt::{Request, RequestKind, Tokenizer};

use super::models::ModelTokenizers;

#[derive(Default)]
pub(crate) struct Vetting {
    /// A rank of the enrolment that was compared last, so that each is compared once.
    compared: Option<Weak<Rank>>,
}

impl Vetting {
    /// Lists what is wrong with `worker`'s tokenizer among its problems.
    pub(crate) async fn step(
        &mut self,
        tokenizers: &ModelTokenizers,
        worker: &Worker,
        endpoint: &Endpoint,
    ) {
        let (Some(facts), Some(rank)) = (worker.facts(), worker.ranks().pop()) else { return };
        let (Some(card), Some(model)) = (facts.base_model(), worker.model()) else { return };
        let tokenizer = match tokenizers.loaded(&model) {
            None => return,
            Some(Err(why)) => return worker.raise(no_tokenizer(&why)),
            Some(Ok(tokenizer)) => tokenizer,
        };
        worker.withdraw(Code::NoTokenizer);
        let enrolment = Arc::downgrade(&rank);
        if !worker.is_up() {
            self.compared = None;
        } else if self.compared.as_ref().is_none_or(|last| !last.ptr_eq(&enrolment)) {
            match disagreement(&tokenizer, endpoint, &card.id, facts.engine).await {
                Some(problem) => worker.raise(problem),
                None => worker.withdraw(Code::TokenizerMismatch),
            }
            self.compared = Some(enrolment);
        }
    }
}

fn no_tokenizer(why: &str) -> Problem {
    let message = format!(
        "the model's tokenizer did not load ({why}), so text prompts are routed by their text \
         prefix. Give --tokenizer the model's folder or hub id"
    );
    Problem::new(Code::NoTokenizer, message)
}

/// Has the engine and the router tokenize one chat, where the engine has a route for that.
async fn disagreement(
    tokenizer: &Tokenizer,
    endpoint: &Endpoint,
    model: &str,
    engine: warmlane_core::EngineKind,
) -> Option<Problem> {
    let messages = json!([
        {"role": "user", "content": "Do we count alike? Zählen wir gleich? 数え方は同じ? 12345"},
        {"role": "assistant", "content": "Let us see."},
        {"role": "user", "content": "def f(x):\n    return x  # indeed"},
    ]);
    let theirs = endpoint.tokenize_chat(model, &messages).await?;
    let fields = [("messages", &*messages.to_string())];
    let found = match tokenizer.token_ids(&Request::new(RequestKind::Chat, &fields), engine) {
        Ok(ours) if ours == theirs => return None,
        Ok(ours) => {
            let alike = ours.iter().zip(&theirs).take_while(|(a, b)| a == b).count();
            let (ours, theirs) = (ours.len(), theirs.len());
            format!("makes {ours} tokens and the engine {theirs}, and only the first {alike} agree")
        }
        Err(error) => format!("fails ({error}), and the engine does not"),
    };
    let message = format!(
        "on a test chat, the router's tokenizer {found}. Give --tokenizer the model that this \
         worker runs, and --chat-template the template that it was started with"
    );
    Some(Problem::new(Code::TokenizerMismatch, message))
}
