//! Dynamo's scheduler. It is handed the result of a lookup, which costs it nothing.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use dynamo_kv_router::indexer::TieredMatchDetails;
use dynamo_kv_router::protocols::WorkerWithDpRank;
use dynamo_kv_router::scheduling::{OverlapAnalysis, PolicyProfile, ScheduleMode, ScheduleRequest};
use dynamo_kv_router::test_utils::SimpleWorkerConfig;
use dynamo_kv_router::{
    ActiveSequencesMultiWorker, DefaultWorkerSelector, KvRouterConfig, LocalScheduler,
    NoopSequencePublisher,
};
use tokio::sync::watch;
use tokio_util::sync::{CancellationToken, DropGuard};

use super::{BLOCK_SIZE, CACHE_TOKENS, Contender, PROMPT_TOKENS};
use crate::fleet::Batch;
use crate::workload::Block;

pub struct Dynamo {
    scheduler: LocalScheduler<NoopSequencePublisher, SimpleWorkerConfig, DefaultWorkerSelector>,
    books: Arc<ActiveSequencesMultiWorker<NoopSequencePublisher>>,
    config: KvRouterConfig,
    running: VecDeque<String>,
    _stop_tasks: DropGuard,
}

pub struct Ask {
    id: String,
    matches: TieredMatchDetails,
    request: ScheduleRequest,
}

impl Dynamo {
    pub fn new(workers: usize) -> Self {
        let config = KvRouterConfig::default();
        let ids = 0..workers as u64;
        let ranks = ids.clone().map(|id| (id, (0, 1))).collect();
        let books =
            ActiveSequencesMultiWorker::new(NoopSequencePublisher, BLOCK_SIZE, ranks, false, 0, "");
        let books = Arc::new(books);
        let total_kv_blocks = Some((CACHE_TOKENS / BLOCK_SIZE) as u64);
        let worker = SimpleWorkerConfig { total_kv_blocks, ..Default::default() };
        let stop = CancellationToken::new();
        let scheduler = LocalScheduler::new(
            Arc::clone(&books),
            watch::channel(ids.map(|id| (id, worker.clone())).collect()).1,
            PolicyProfile::synthetic(config.router_queue_threshold, config.router_queue_policy),
            BLOCK_SIZE as u32,
            DefaultWorkerSelector::new(None, "decode"),
            None,
            None,
            None,
            None,
            Duration::from_secs(60),
            config.router_track_prefill_tokens,
            stop.clone(),
            "decode",
            false,
        );
        Self { scheduler, books, config, running: VecDeque::new(), _stop_tasks: stop.drop_guard() }
    }
}

impl Contender for Dynamo {
    type Ask = Ask;

    fn ask(&self, serial: u64, prompt: &[Block], overlaps: &[u32]) -> Ask {
        let mut matches = TieredMatchDetails::default();
        let workers = (0..).map(WorkerWithDpRank::from_worker_id);
        let scores = workers.zip(overlaps.iter().copied()).filter(|&(_, blocks)| blocks > 0);
        matches.device.overlap_scores.scores.extend(scores);
        let request = ScheduleRequest {
            mode: ScheduleMode::Tracked { request_id: serial.to_string() },
            token_seq: Some(prompt.iter().map(|block| block.id).collect()),
            block_hashes: None,
            isl_tokens: PROMPT_TOKENS,
            lora_name: None,
            expected_output_tokens: None,
            affinity_target: None,
            pinned_worker: None,
            allowed_worker_ids: None,
            routing_constraints: Default::default(),
            router_config_override: None,
            priority_jump: 0.0,
            strict_priority: 0,
            policy_class: None,
            session_context: None,
            overlap: Default::default(),
            kv_transfer_candidates: None,
            retain_kv_transfer_chain: false,
            shared_cache_hits: None,
        };
        Ask { id: serial.to_string(), matches, request }
    }

    async fn start(&mut self, Ask { id, matches, mut request }: Ask) -> Result<(usize, usize)> {
        request.overlap = OverlapAnalysis::new(&self.config, BLOCK_SIZE as u32, &matches).signals();
        let response = self.scheduler.schedule_request(request).await?;
        self.scheduler.mark_prefill_completed(&id).await?;
        self.running.push_back(id);
        Ok((response.best_worker.worker_id as usize, response.cached_tokens))
    }

    async fn finish_oldest(&mut self) -> Result<()> {
        Ok(self.scheduler.free(&self.running.pop_front().context("nothing is running")?).await?)
    }

    fn apply(&mut self, _: usize, _: &[Batch]) {}

    fn running(&self) -> usize {
        self.books.active_request_counts().values().sum()
    }
}
