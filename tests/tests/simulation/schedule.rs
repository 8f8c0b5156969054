//! The schedule: each step is drawn from the seed, and nothing else decides what happens.

use std::time::Duration;

use holdfast_proto::wire::{Credential, Verb};
use holdfast_replica::LogLimits;
use holdfast_replica::input::Input;
use holdfast_replica::reading::read::Freshness;

use crate::informer::Replica;
use crate::model::{Query, State};
use crate::readers::Ending;
use crate::reflectors::Reflector;
use crate::rights::{self, STEADY};
use crate::view::without_view_versions;
use crate::watchers::Watcher;
use crate::world::{Counts, Simulation};

const STEPS: usize = 900;

impl Simulation {
    pub fn run(mut self) -> Counts {
        // Each seed has its own weather.
        let (faults, paces) = (self.random.u8(1..6), [self.random.u8(1..=16), self.random.u8(1..=16)]);
        (self.faults, self.model.has_large_objects) = (true, self.random.u8(..8) == 0);
        self.at_each_edge(Self::furnish_edge);
        for _ in 0..STEPS {
            let which = self.random.usize(..2);
            match self.random.u8(..100) {
                roll if roll < faults => self.fault(which),
                0..=9 => self.connect(),
                10..=16 => self.model.write(&mut self.random),
                17 => self.change_rights(),
                18..=20 => self.switch_edges(),
                21..=32 => {
                    (0..self.random.u8(..=paces[which])).for_each(|_| _ = self.replicas[which].advance(&self.model))
                }
                33 => self.replicas[which].bookmark(),
                34..=35 => self.tick(Duration::from_secs(5)),
                36..=43 => self.begin_read(),
                44..=55 if !self.edge.requests.is_empty() => {
                    let index = self.random.usize(..self.edge.requests.len());
                    self.advance_read(index);
                }
                56..=65 => self.advance_watchers(which..which + 1),
                66..=70 if self.edge.view.is_some() => self.disturb_view(),
                71..=82 if self.edge.view.is_some() => self.advance_watchers(which..which + 1),
                roll => (0..self.random.u8(1..9)).for_each(|_| _ = self.carry(roll % 3)),
            }
        }
        (self.faults, self.model.is_down, self.model.rights.undecided) = (false, false, None);
        self.at_each_edge(Self::audit_access);
        self.model.rights.allow_all();
        self.at_each_edge(Self::converge);
        self.counts
    }

    fn furnish_edge(&mut self) {
        if self.random.bool() {
            self.edge.log_limits = LogLimits { events: self.random.u64(1..8), step: 2, ..LogLimits::default() };
            self.edge.restart();
        }
        for _ in 0..2 {
            let query = Query::draw(&mut self.random);
            match &mut self.edge.view {
                Some(view) => view.reflectors.push(Reflector::new(query, self.random.bool())),
                None => self.edge.watchers.push(Watcher::new(query, self.random.bool())),
            }
        }
        if self.edge.view.is_some() {
            self.turn_view_on();
        }
    }

    fn disturb_view(&mut self) {
        match self.random.u8(..12) {
            0..=3 => self.change_plan(),
            4..=5 => self.store_fault(),
            // A view starts only after a sync has come through.
            6..=8 => self.drain(),
            _ => self.set_disk_full(false),
        }
    }

    pub fn draw_credential(&mut self) -> Credential {
        match self.random.u8(..4) {
            0 => rights::token(STEADY, 1),
            1 => self.model.rights.draw_token(&mut self.random),
            _ => Credential::EDGE,
        }
    }

    /// Tokens are verified again after minutes, and pauses last seconds. So the two clocks run at different speeds.
    fn tick(&mut self, elapsed: Duration) {
        (self.model.is_down, self.model.rights.undecided) = (false, None);
        self.now += 20 * elapsed;
        self.process(vec![Input::Tick(elapsed)]);
    }

    fn recheck(&mut self) {
        self.edge.connection.iter_mut().for_each(|connection| connection.cloud.recheck());
    }

    fn change_rights(&mut self) {
        self.trace(format_args!("rights change"));
        self.model.rights.change(&mut self.random);
        if self.random.bool() {
            self.recheck();
        }
    }

    fn fault(&mut self, replica: usize) {
        match self.random.u8(..28) {
            0..=8 => self.cut(),
            9..=10 => self.restart_edge(),
            11..=12 => {
                self.at_each_edge(|this| {
                    if this.edge.connection.as_ref().is_some_and(|it| it.replica == replica) {
                        this.cut();
                    }
                });
                self.replicas[replica] = Replica::start(&self.model);
            }
            13..=15 => self.replicas[replica].break_watch(),
            16..=18 => self.replicas[replica].expire_watch(),
            19..=20 => self.replicas[replica].stall(),
            21..=22 => self.edge.connection.iter_mut().for_each(|it| it.cloud.fail_one(&mut self.random)),
            // These two last until the next tick.
            23 => self.model.is_down = true,
            24 => {
                self.model.rights.undecided = self.random.choice(Verb::ALL);
                self.recheck();
            }
            _ => self.recheck(),
        }
    }

    fn begin_read(&mut self) {
        let (query, credential) = (Query::draw(&mut self.random), self.draw_credential());
        let verb = if matches!(query, Query::Name(_)) && self.random.u8(..4) > 0 { Verb::Get } else { Verb::List };
        let some_version = self.random.u64(..=self.model.version());
        let freshness = match self.random.u8(..9) {
            0..=3 => Freshness::Newest,
            4..=5 => Freshness::AtLeast(0),
            6..=7 => Freshness::AtLeast(some_version),
            // No edge has that, so it is forwarded.
            _ => Freshness::Exact(u64::MAX),
        };
        self.edge.requests.push(self.request_as(credential, query, verb, freshness));
        self.advance_read(self.edge.requests.len() - 1);
    }

    fn advance_read(&mut self, index: usize) {
        let mut request = self.edge.requests.swap_remove(index);
        match self.poll(&mut request) {
            None => self.edge.requests.push(request),
            Some(Ending::Served(served)) => _ = self.check(&request, &served),
            Some(_) => {}
        }
    }

    fn advance_watchers(&mut self, chosen: std::ops::Range<usize>) {
        if self.edge.view.is_some() {
            let mut reflectors = std::mem::take(&mut self.view_edge().reflectors);
            reflectors[chosen].iter_mut().for_each(|reflector| self.advance_reflector(reflector));
            self.view_edge().reflectors = reflectors;
            return;
        }
        let mut watchers = std::mem::take(&mut self.edge.watchers);
        watchers[chosen].iter_mut().for_each(|watcher| self.advance_watcher(watcher));
        self.edge.watchers = watchers;
    }

    /// Gives everything time, on a link without faults.
    fn calm_down(&mut self) {
        self.connect();
        for _ in 0..12 {
            self.drain();
            self.process(vec![Input::Tick(Duration::from_secs(20))]);
            self.advance_watchers(0..2);
            (0..self.edge.requests.len()).rev().for_each(|index| self.advance_read(index));
        }
        if let Some(request) = self.edge.requests.first() {
            panic!("does not converge: {request} never ends");
        }
    }

    /// One recheck after a right has gone, it is gone at the edge, and cutting the link does not bring it back.
    fn audit_access(&mut self) {
        if self.edge.view.is_some() {
            self.set_disk_full(false);
        }
        self.recheck();
        self.calm_down();
        self.edge.watchers.iter().for_each(|watcher| self.check_may_watch(watcher));
        self.cut();
        let mut credentials = self.model.rights.valid_tokens();
        credentials.push(Credential::EDGE);
        for (credential, query) in credentials.iter().flat_map(|it| Query::ALL.map(|query| (it, query))) {
            for verb in
                [Verb::List, Verb::Get].into_iter().filter(|&it| it == Verb::List || matches!(query, Query::Name(_)))
            {
                if self.model.rights.authorize(self.edge.name, credential, verb, &query.scope()).is_err() {
                    let answer = self.read_as(credential.clone(), verb, query, Freshness::AtLeast(0));
                    assert_eq!(answer, None, "a right outlives its recheck: {verb:?} {query:?}");
                }
            }
        }
    }

    /// What a reader is to get once the edge has caught up, less the versions that the view has made.
    fn newest(&self, query: Query) -> State {
        let now = self.model.version();
        if self.catalog().view_of(&query.scope()).is_none() {
            return self.model.select(query, now);
        }
        let source = self.model.select(Query::All, self.source_version());
        assert_eq!(source, self.model.select(Query::All, now), "does not converge: the view's source");
        self.expected_in_view(query)
    }

    fn converge(&mut self) {
        let needs_view =
            self.edge.reflectors().any(|it| it.awaits_view()) || (self.edge.view.is_some() && self.random.bool());
        if needs_view {
            self.connect();
            self.turn_view_on();
        }
        self.calm_down();
        assert!(!needs_view || self.catalog().view_of(&Query::All.scope()).is_some(), "the view does not start");
        let now = self.model.version();
        for Reflector { query, state, .. } in self.edge.view.iter().flat_map(|view| &view.reflectors) {
            let state = without_view_versions(state.clone());
            assert_eq!(state, self.newest(*query), "does not converge: a reflector of {query:?}");
        }
        for watcher in &self.edge.watchers {
            assert_eq!(
                watcher.state,
                self.model.select(watcher.query, now),
                "does not converge: a watcher of {:?}",
                watcher.query
            );
        }
        for query in [Query::Name("a"), Query::Label("1"), Query::NotLabel("2"), Query::All] {
            assert_eq!(
                self.read(query, Freshness::AtLeast(0)).map(without_view_versions),
                Some(self.newest(query)),
                "does not converge: {query:?}"
            );
        }
    }
}
