<mujoco model="quadruped">
  <!-- A robot of 5 kg with two servos in each leg. At zero, it stands with its knees bent. -->
  <compiler angle="radian"/>
  <option timestep="0.01" integrator="implicitfast"/>

  <default>
    <joint axis="0 1 0" armature="0.01" damping="0.2"/>
    <geom type="capsule" contype="0" conaffinity="0"/>
    <position kp="30" kv="0.8" ctrlrange="-0.7 0.7" forcerange="-6 6"/>
    <default class="thigh">
      <geom fromto="0 0 0 -0.08 0 -0.13" size="0.02" mass="0.25"/>
    </default>
    <default class="shin">
      <geom fromto="0 0 0 0.08 0 -0.13" size="0.015" mass="0.12" contype="1"/>
    </default>
  </default>

  <worldbody>
    <geom name="floor" type="plane" size="0 0 1" conaffinity="1"/>
    <body name="torso" pos="0 0 0.28">
      <freejoint/>
      <geom type="box" size="0.22 0.09 0.04" mass="3.5"/>
      <body name="front_left_thigh" pos="0.19 0.12 0">
        <joint name="front_left_hip"/>
        <geom class="thigh"/>
        <body name="front_left_shin" pos="-0.08 0 -0.13">
          <joint name="front_left_knee"/>
          <geom class="shin"/>
          <site name="front_left_foot" pos="0.08 0 -0.13"/>
        </body>
      </body>
      <body name="front_right_thigh" pos="0.19 -0.12 0">
        <joint name="front_right_hip"/>
        <geom class="thigh"/>
        <body name="front_right_shin" pos="-0.08 0 -0.13">
          <joint name="front_right_knee"/>
          <geom class="shin"/>
          <site name="front_right_foot" pos="0.08 0 -0.13"/>
        </body>
      </body>
      <body name="hind_left_thigh" pos="-0.19 0.12 0">
        <joint name="hind_left_hip"/>
        <geom class="thigh"/>
        <body name="hind_left_shin" pos="-0.08 0 -0.13">
          <joint name="hind_left_knee"/>
          <geom class="shin"/>
          <site name="hind_left_foot" pos="0.08 0 -0.13"/>
        </body>
      </body>
      <body name="hind_right_thigh" pos="-0.19 -0.12 0">
        <joint name="hind_right_hip"/>
        <geom class="thigh"/>
        <body name="hind_right_shin" pos="-0.08 0 -0.13">
          <joint name="hind_right_knee"/>
          <geom class="shin"/>
          <site name="hind_right_foot" pos="0.08 0 -0.13"/>
        </body>
      </body>
    </body>
  </worldbody>

  <actuator>
    <position joint="front_left_hip"/>
    <position joint="front_left_knee"/>
    <position joint="front_right_hip"/>
    <position joint="front_right_knee"/>
    <position joint="hind_left_hip"/>
    <position joint="hind_left_knee"/>
    <position joint="hind_right_hip"/>
    <position joint="hind_right_knee"/>
  </actuator>
</mujoco>
