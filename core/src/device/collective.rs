//! Sums and broadcasts among the ranks of a job, in buckets, over an engine that others wrote.

use std::ops::Range;
use std::sync::Arc;

use super::Device;
use crate::base::{Dtype, Lock, Result, ensure, error, zeroed};
use crate::gpu::Event;
use crate::memory::{MemoryKind, Tensor, View, with_host_bytes};

/// The numbers that a roll call adds up for its caller.
pub const TALLIES: usize = 3;
/// Before those: the failed ranks, the sum of their numbers, and the sums of the topics and of
/// their squares.
const OWN_TALLIES: usize = 4;

/// The most numbers that [`Transport::sum_numbers`] is given.
pub fn most_numbers(ranks: usize) -> usize {
    (OWN_TALLIES + TALLIES).max(ranks)
}

/// Works in place on packed views.
pub trait Transport: Send {
    /// Whose memory it takes; `None` for the host's.
    fn device(&self) -> Option<&Arc<Device>>;
    /// Of f32 or f64.
    fn sum(&mut self, data: &View) -> Result;
    /// Of a few numbers of the host, which hold their sums on return.
    fn sum_numbers(&mut self, numbers: &mut [f64]) -> Result;
    /// The sum of each rank's data times its weight. It starts at an event, and runs beside the
    /// device's later work. Only a transport that has a device is asked for it.
    fn sum_after(&mut self, _data: &View, _weight: f64, _event: &Event) -> Result {
        unreachable!("the transport has no device")
    }
    /// From rank 0.
    fn broadcast(&mut self, data: &View) -> Result;
    /// Returns when the transfers so far are complete.
    fn wait(&mut self) -> Result;
}

pub struct Collective {
    rank: usize,
    ranks: usize,
    bucket_bytes: usize,
    channel: Lock<Channel>,
}

struct Channel {
    transport: Box<dyn Transport>,
    /// The ranks are out of step after one.
    failure: Option<String>,
}

impl Collective {
    pub fn new(
        (rank, ranks): (usize, usize),
        bucket_bytes: usize,
        transport: Box<dyn Transport>,
    ) -> Self {
        let channel = Lock::new("collective", Channel { transport, failure: None });
        Self { rank, ranks, bucket_bytes, channel }
    }

    fn transfer(&self, work: &mut dyn FnMut(&mut dyn Transport) -> Result) -> Result {
        self.channel.take(|Channel { transport, failure }| {
            if let Some(cause) = failure {
                return Err(error!(State, "the collective is out of sync since {cause}"));
            }
            let outcome = work(&mut **transport).and_then(|()| transport.wait());
            outcome.inspect_err(|error| *failure = Some(error.to_string()))
        })
    }
}

/// Points in the stream of a pass that computes a gradient.
#[derive(Default)]
pub struct Marks {
    /// Where the link has its copy of the loss.
    pub loss: Option<Event>,
    /// Where the flat gradient is final from that element on. The elements descend to 0.
    pub gradient: Vec<(usize, Event)>,
}

/// A collective as one device's vectors use it.
pub struct Link {
    collective: Arc<Collective>,
    device: Arc<Device>,
    /// Where the transport can reach.
    place: Arc<Device>,
    calls_host: bool,
    /// If sums overlap the backward pass, four numbers in pinned memory: a pass's three results, and the
    /// device's flag for faults.
    results: Option<Tensor>,
    /// A bucket, for vectors that are elsewhere or of a half type.
    staging: Option<Tensor>,
    bucket_len: usize,
}

impl Link {
    /// It serves for roll calls at once, so that a failure of [`Self::reserve`] can be told.
    pub fn new(collective: Arc<Collective>, device: &Arc<Device>) -> Result<Self> {
        let own = collective.channel.take(|channel| Ok(channel.transport.device().cloned()))?;
        let (calls_host, place) = (own.is_none(), own.unwrap_or_else(|| Arc::clone(device.host())));
        Ok(Self {
            results: None,
            staging: None,
            collective,
            device: Arc::clone(device),
            place,
            calls_host,
            bucket_len: 1,
        })
    }

    /// Makes room to transfer parts of vectors of that dtype and length.
    pub fn reserve(&mut self, own: Dtype, len: usize) -> Result {
        let is_elsewhere = self.place.id() != self.device.id();
        ensure!(
            self.calls_host || !is_elsewhere,
            WrongDevice,
            "the model and the collective belong to different devices"
        );
        let dtype = own.computed();
        self.bucket_len = (self.collective.bucket_bytes / dtype.size()).min(len).max(1);
        if is_elsewhere || dtype != own {
            self.staging = Some(self.place.tensor(dtype, [self.bucket_len])?);
        } else if !self.calls_host {
            let pinned = self.device.allocate(4 * size_of::<f64>(), MemoryKind::Pinned)?;
            self.results = Some(Tensor::packed(pinned, 0, Dtype::F64, [4].into())?);
        }
        Ok(())
    }

    /// Whether sums can start while the backward pass still runs, with [`Self::sum_as_marked`].
    pub fn overlaps(&self) -> bool {
        self.results.is_some()
    }

    /// Queues a copy of a pass's three results, and returns the point at which it is complete.
    pub fn send_results(&self, results: &View) -> Result<Event> {
        let pinned = self.results.as_ref().expect("the link overlaps");
        self.device.on_gpu(|gpu| {
            gpu.copy_packed(results, &pinned.slice(0..3))?;
            gpu.copy_fault_flag(&pinned.at(3))?;
            gpu.mark()
        })
    }

    /// Waits for that copy alone, unless there is a fault in the data to report.
    pub fn receive_results(&self, sent: &Event) -> Result<[f64; 3]> {
        sent.wait()?;
        let pinned = self.results.as_ref().expect("the link overlaps");
        let [results @ .., flag]: [f64; 4] = with_host_bytes(pinned, bytemuck::pod_read_unaligned);
        if flag.to_bits() != 0 {
            self.device.synchronize()?;
        }
        Ok(results)
    }

    /// Sums the ranks' weighted vectors, each bucket as soon as it is final. A backward pass finishes
    /// the last first.
    pub fn sum_as_marked(
        &self,
        (flat, weight): (&View, f64),
        parts: &mut dyn Iterator<Item = Range<usize>>,
        marks: &[(usize, Event)],
    ) -> Result {
        let buckets: Vec<_> = self.buckets(parts).collect();
        self.collective.transfer(&mut |transport| {
            buckets.iter().rev().try_for_each(|bucket| {
                let (_, event) = &marks[marks.partition_point(|(start, _)| *start > bucket.start)];
                transport.sum_after(&flat.slice(bucket.clone()), weight, event)
            })
        })
    }

    fn buckets(
        &self,
        parts: impl Iterator<Item = Range<usize>>,
    ) -> impl Iterator<Item = Range<usize>> {
        parts.flat_map(move |part| {
            let starts = part.clone().step_by(self.bucket_len);
            starts.map(move |start| start..part.end.min(start + self.bucket_len))
        })
    }

    pub fn rank(&self) -> usize {
        self.collective.rank
    }

    pub fn ranks(&self) -> usize {
        self.collective.ranks
    }

    pub fn bucket_len(&self) -> usize {
        self.bucket_len
    }

    pub fn calls_host(&self) -> bool {
        self.calls_host
    }

    /// Adds up each rank's numbers. If one of them comes with an error, or about another topic, all
    /// get an error, and none is left waiting.
    pub fn roll_call(&self, topic: u16, own: Result<[f64; TALLIES]>) -> Result<[f64; TALLIES]> {
        let (failed, topic) = (f64::from(own.is_err()), f64::from(topic));
        let mut sums = [0.0; OWN_TALLIES + TALLIES];
        let (head, tail) = sums.split_at_mut(OWN_TALLIES);
        head.copy_from_slice(&[failed, failed * self.rank() as f64, topic, topic * topic]);
        tail.copy_from_slice(own.as_ref().unwrap_or(&[0.0; TALLIES]));
        let exchanged = self.sum_numbers(&mut sums);
        own.and(exchanged)?;

        let [failures, failed_rank, topics, squares, theirs @ ..] = sums;
        ensure!(
            failures != 1.0,
            State,
            "rank {failed_rank} failed; see that rank's error for the cause"
        );
        ensure!(
            failures == 0.0,
            State,
            "{failures} other ranks failed; see their errors for the cause"
        );
        // The squares' mean is that of the topic only if no rank deviates.
        let ranks = self.ranks() as f64;
        ensure!(
            topics == ranks * topic && squares == ranks * topic * topic,
            State,
            "the ranks disagree: all must make the same calls, with the same model, optimizer and options"
        );
        Ok(theirs)
    }

    /// Of each rank's number.
    pub fn largest(&self, own: usize) -> Result<usize> {
        let mut all = zeroed(self.ranks())?;
        all[self.rank()] = own as f64;
        self.sum_numbers(&mut all).map(|()| all.into_iter().fold(0.0, f64::max) as usize)
    }

    fn sum_numbers(&self, numbers: &mut [f64]) -> Result {
        self.collective.transfer(&mut |transport| transport.sum_numbers(numbers))
    }

    pub fn sum(&self, flat: &View, parts: &mut dyn Iterator<Item = Range<usize>>) -> Result {
        self.in_buckets(flat, parts, |transport, bucket| transport.sum(bucket))
    }

    pub fn broadcast(&self, flat: &View, parts: &mut dyn Iterator<Item = Range<usize>>) -> Result {
        self.in_buckets(flat, parts, |transport, bucket| transport.broadcast(bucket))
    }

    fn in_buckets(
        &self,
        flat: &View,
        parts: &mut dyn Iterator<Item = Range<usize>>,
        transfer: fn(&mut dyn Transport, &View) -> Result,
    ) -> Result {
        let mut buckets = self.buckets(parts).map(|bucket| flat.slice(bucket));
        self.collective.transfer(&mut |transport| {
            buckets.try_for_each(|bucket| {
                let Some(staging) = &self.staging else { return transfer(transport, &bucket) };
                let staged = staging.slice(0..bucket.count());
                self.place.copy_from(&self.device, &bucket, &staged)?;
                transfer(transport, &staged)?;
                self.device.copy_from(&self.place, &staged, &bucket)
            })
        })
    }
}
