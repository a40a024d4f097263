use std::sync::mpsc::Sender;

use ir::Candidate;

use super::*;

/// Always picks the token that is its number. Each step waits until its gate is opened or gone.
struct Gated([Candidate; 1], Receiver<()>);

impl Backend for Gated {
    fn run(&mut self, _: &Step) -> Result<(), Fault> {
        let _ = self.1.recv();
        Ok(())
    }

    fn picked(&self, _: usize) -> Picked<'_> {
        Picked { candidates: &self.0, ..Picked::default() }
    }
}

impl Pipeline for Gated {}

/// Two replicas, each with room for one job.
struct Pair {
    commands: Sender<Command>,
    reports: Receiver<Report>,
    gates: [Option<Sender<()>>; 2],
}

impl Pair {
    /// Each is then held in the first step of a job of its own, which are numbers 0 and 1.
    fn busy(step_timeout: Duration) -> Self {
        let config = serde_json::json!({"model_type": "gpt2", "n_layer": 1, "vocab_size": 9});
        let bounds = crate::prepare(&config, &Default::default()).unwrap().plan.bounds;
        let bounds = Bounds { running_jobs: 1, jobs: 4, ..bounds };
        let (commands, inbox) = mpsc::channel();
        let (outbox, reports) = mpsc::channel();
        let mut backends = Vec::new();
        let gates = [0, 1].map(|token| {
            let (gate, held) = mpsc::channel();
            backends.push(Gated([Candidate { token, ..Candidate::default() }], held));
            Some(gate)
        });
        let listener = move |report_batch: &[Report]| {
            report_batch.iter().for_each(|it| drop(outbox.send(it.clone())))
        };
        thread::spawn(move || serve(backends, bounds, step_timeout, listener, &inbox));
        let pair = Self { commands, reports, gates };
        for id in 0..2 {
            pair.submit(id, false);
            assert_eq!(pair.next_event(), (id, Event::Started));
        }
        pair
    }

    fn submit(&self, id: u64, masked: bool) {
        let job = Job { prompt: vec![5], max_new_tokens: 1, masked, ..Job::default() };
        self.commands.send(Command::Submit(JobId(id), Box::new(job))).unwrap();
    }

    fn next_event(&self) -> (u64, Event) {
        loop {
            match self.reports.recv_timeout(Duration::from_secs(30)).unwrap() {
                Report::Job(JobId(id), event) => return (id, event),
                Report::Step { .. } => {}
                Report::NotAdapted(_, cause) | Report::Stopped(cause) => panic!("{cause}"),
            }
        }
    }

    /// The next job to get a token, and its replica.
    fn next_token(&self) -> (u64, u32) {
        loop {
            if let (id, Event::Token { token, .. }) = self.next_event() {
                return (id, token);
            }
        }
    }
}

#[test]
fn jobs_that_wait_go_in_order_to_whichever_replica_is_free() {
    let mut pair = Pair::busy(Duration::MAX);
    (2..6).for_each(|id| pair.submit(id, id == 4));
    pair.commands.send(Command::Mask(JobId(4), vec![u32::MAX])).unwrap();
    pair.commands.send(Command::Cancel(JobId(3))).unwrap();
    (6..8).for_each(|id| pair.submit(id, false));
    assert_eq!(pair.next_event(), (7, Event::Failed(Failure::QueueFull)));

    pair.gates[1] = None;
    let (own, replica) = pair.next_token();
    assert_eq!(replica, 1);
    assert_eq!([(); 4].map(|()| pair.next_token()), [2, 4, 5, 6].map(|id| (id, 1)));
    pair.gates[0] = None;
    assert_eq!(pair.next_token(), (1 - own, 0));
}

#[test]
fn a_replica_that_hangs_stops_the_engine_though_the_other_works() {
    let mut pair = Pair::busy(Duration::from_millis(1500));
    pair.gates[1] = None;
    let last = pair.reports.iter().find(|report| matches!(report, Report::Stopped(_)));
    assert!(matches!(last, Some(Report::Stopped(cause)) if cause.contains("replica 0 hung")));
    pair.gates[0] = None;
    assert_eq!(pair.reports.iter().count(), 0);
}
