//! A program posts its last requests and ends the queue pair at once, as rdma-core's `mckey` does.

use weft_config::Settings;
use weft_sim::roce::{self, Terms};
use weft_sim::{End, LOSSLESS, World, millis};
use weft_verbs::{Data, Extra, Operation, QpType, SendFlags, SendRequest, State, Status};

const SEND: Operation = Operation::Send(Extra::None);
/// So many, and so small, that they wait for the engine's next turn in the hope of more.
const MESSAGES: u64 = 12;
const SMALL: usize = 8;

#[derive(Clone, Copy, Debug)]
enum Teardown {
    Destroy,
    Enter(State),
    DestroyId,
    Exit,
}

const ON_EVERY_TRANSPORT: [Teardown; 4] =
    [Teardown::Destroy, Teardown::Enter(State::Error), Teardown::Enter(State::Reset), Teardown::Exit];

impl Teardown {
    fn apply(self, end: &End) {
        let device = &end.host.device;
        match self {
            Self::Destroy => device.destroy_qp(&end.qp),
            Self::Enter(state) => end.enter(state),
            Self::DestroyId => device.release(end.connection.unwrap()),
            Self::Exit => drop(device.hold()),
        }
    }
}

/// Posts a list of unsignaled messages and tears the sender down, with no turn in between. All must arrive.
fn expect_arrival(world: &World, [sender, receiver]: [End; 2], operation: Operation, len: usize, teardown: Teardown) {
    (0..=MESSAGES).for_each(|id| receiver.receive(id, &[receiver.piece(0, receiver.memory().len())]));
    // After this one, the neighbour is known and the connection is idle.
    sender.post(0, operation, 1);
    receiver.wait(world);
    sender.wait(world);

    let data = Data::Registered(&[sender.piece(0, len)]);
    let mut sends = sender.qp.pair.sends.lock();
    for id in 1..=MESSAGES {
        sends.post(&SendRequest { id, operation, flags: SendFlags::empty(), data }).unwrap();
    }
    sender.host.device.ring_sends(&sender.qp, sends);
    teardown.apply(&sender);
    world.run_for(millis(10));

    let arrivals = std::iter::from_fn(|| receiver.poll()).filter(|cqe| cqe.status == Status::Success);
    assert_eq!(arrivals.count() as u64, MESSAGES, "{teardown:?} after {operation:?} of {len} bytes");
}

fn roce_ends(qp_type: QpType) -> (World, [End; 2]) {
    let mut world = World::new(0, LOSSLESS);
    let ends = [(); 2].map(|()| End::of_type(&world.add(roce::settings()), qp_type, 1 << 15));
    (world, ends)
}

#[test]
fn sends_leave_before_a_teardown_on_iwarp() {
    for teardown in ON_EVERY_TRANSPORT.into_iter().chain([Teardown::DestroyId]) {
        let mut world = World::new(0, LOSSLESS);
        let [a, b] = [(); 2].map(|()| world.add(Settings::default()));
        expect_arrival(&world, world.pair(&a, &b, SMALL).into(), SEND, SMALL, teardown);
    }
}

#[test]
fn sends_leave_before_a_teardown_on_roce() {
    // The longest take the engine a dozen turns, and still fit the link's queue.
    for (qp_type, len) in [(QpType::Rc, SMALL), (QpType::Uc, SMALL), (QpType::Uc, 1 << 15)] {
        for teardown in ON_EVERY_TRANSPORT {
            let (world, ends) = roce_ends(qp_type);
            roce::connect(&ends[0], &ends[1], Terms::default());
            expect_arrival(&world, ends, SEND, len, teardown);
        }
    }
}

#[test]
fn datagrams_leave_before_a_teardown() {
    for teardown in ON_EVERY_TRANSPORT {
        let (world, ends) = roce_ends(QpType::Ud);
        ends.iter().for_each(roce::start_datagrams);
        let datagram = Operation::Datagram { to: roce::destination_of(&ends[1]), immediate: None };
        expect_arrival(&world, ends, datagram, SMALL, teardown);
    }
}
