reflexd_robot: 1
control_period: 0.02
joint_names: [hip, thigh, calf, tail]
default_position: [0.1, 0.8, -1.5, 0.0]
kp: [40, 40, 40, 5]
kd: [1, 1, 1, 0.2]
command_clip: [[-0.5, -0.3, -1], [1, 0.3, 1]]
gait: {period: 0.8, first_step: 1}
history_order: term
history_start: first
observation:
- {term: angular_velocity, scale: 0.25, history: [2, 1, 0]}
- {term: gravity, history: [2, 1, 0]}
- {term: command, scale: [2, 2, 0.25]}
- {term: relative_joint_position}
- {term: joint_velocity, joints: [hip, thigh, calf, tail], clip: [-20, 20], scale: 0.05}
- {term: last_action, history: [1, 0]}
- {term: gait_phase}
action:
  joints: [calf, thigh, hip]
  scale: 0.25
  clip: [-100, 100]
