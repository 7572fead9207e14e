use super::*;
use LayoutCommand::*;

fn profile(number: u64, machine_version: u32) -> Profile {
    Profile { name: format!("n{number}"), machine_version, ..Profile::default() }
}

fn cluster(nodes: u64, hosts: u64) -> Layout {
    Layout::found(Members::founders((1..=nodes).map(|it| (NodeId(it), profile(it, 1)))), (1..=hosts).map(GroupId))
}

fn finish_moves(layout: &mut Layout) {
    while let Some((group, placement)) = layout.placements.iter().find(|(_, placement)| placement.is_moving) {
        layout.change(Settled { group: *group, revision: placement.revision });
    }
}

fn join(layout: &mut Layout, number: u64) {
    layout.change(Admit { node: NodeId(number), profile: profile(number, 1), replaces: None });
    finish_moves(layout);
}

fn wanted(layout: &Layout, group: u64) -> Vec<u64> {
    layout.placements[&GroupId(group)].wanted.iter().map(|node| node.0).collect()
}

#[test]
fn replicas_and_leaders_are_even_when_placed_and_after_a_rebalance() {
    let mut grown = cluster(3, 12);
    (4..=6).for_each(|number| join(&mut grown, number));
    assert_eq!(Vec::from_iter(grown.loads().into_values()), [12, 12, 12, 0, 0, 0]);
    grown.change(Rebalance);
    for layout in [cluster(6, 12), grown] {
        assert_eq!(Vec::from_iter(layout.loads().into_values()), [6; 6]);
        assert_eq!(Vec::from_iter(layout.leads().into_values()), [2; 6]);
    }
}

#[test]
fn a_node_leaves_its_virtual_hosts_before_it_leaves_the_cluster() {
    let mut layout = cluster(1, 1);
    layout.change(Remove(NodeId(1)));
    (2..=4).for_each(|number| join(&mut layout, number));
    assert_eq!(wanted(&layout, 1), [1, 2, 3]);
    layout.change(Remove(NodeId(1)));
    assert_eq!((wanted(&layout, 0), wanted(&layout, 1)), (vec![1, 2, 3, 4], vec![2, 3, 4]));
    finish_moves(&mut layout);
    assert_eq!((wanted(&layout, 0), layout.members.named("n1")), (vec![2, 3, 4], None));
    assert_eq!(layout.placements[&GroupId(1)].founders_for(NodeId(1)), None);
}

#[test]
fn a_move_to_a_node_that_stays_away_is_undone() {
    let mut layout = cluster(3, 2);
    join(&mut layout, 4);
    layout.change(Rebalance);
    assert_eq!(layout.loads()[&NodeId(4)], 1);
    layout.change(Absence { node: NodeId(4), is_absent: true });
    assert_eq!([1, 2].map(|group| wanted(&layout, group)), [[1, 2, 3], [1, 2, 3]]);
}

#[test]
fn a_machine_version_is_switched_on_once_all_have_it_and_then_keeps_older_nodes_out() {
    let mut layout = cluster(2, 1);
    for number in [1, 2] {
        assert_eq!(layout.members.machine_version, 1);
        layout.change(Describe { node: NodeId(number), profile: profile(number, 2) });
    }
    join(&mut layout, 3);
    assert_eq!((layout.members.machine_version, layout.members.all.len()), (2, 2));
}

#[test]
fn any_commands_leave_every_group_with_members_for_its_holders() {
    for seed in 0..200 {
        let (mut random, mut layout) = (fastrand::Rng::with_seed(seed), cluster(3, 3));
        for _ in 0..100 {
            let (node, group, name) = (NodeId(random.u64(1..9)), GroupId(random.u64(..4)), random.u64(1..6));
            let revision = layout.placements[&group].revision;
            let commands = [
                Admit { node, profile: profile(name, 1), replaces: layout.members.named(&format!("n{name}")) },
                Absence { node, is_absent: random.bool() },
                Remove(node),
                AddReplica { group, node },
                RemoveReplica { group, node },
                Rebalance,
                Settled { group, revision },
                Settled { group, revision },
            ];
            layout.change(random.choice(commands).unwrap());
            for placement in layout.placements.values() {
                assert!(!placement.wanted.is_empty() && placement.wanted.is_subset(&placement.holders), "seed {seed}");
                assert!(placement.holders.iter().all(|node| layout.members.all.contains_key(node)), "seed {seed}");
            }
        }
    }
}
